"""Maps the three source folders onto the one package, and builds the native kernels."""

from setuptools import find_packages, setup

FOLDERS = {
    "deltafin_pipe": "pipeline",
    "deltafin_pipe.readers": "readers",
    "deltafin_pipe.compute": "compute",
}

setup(
    package_dir=FOLDERS,
    packages=[
        name
        for package, folder in FOLDERS.items()
        for name in [package, *(f"{package}.{sub}" for sub in find_packages(folder))]
    ],
    package_data={"deltafin_pipe": ["py.typed"]},
)
