from deltafin_pipe.cli.main import main

main()
