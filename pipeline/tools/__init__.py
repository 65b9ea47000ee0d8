"""What measures and checks the engine: `bench`, `doctor`, `synth` and `tune`."""
