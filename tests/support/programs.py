import os
import shutil
from glob import glob

import pytest


def require_program(name, *folder_patterns):
    """The path of a program. Where it is missing, the test is skipped; in CI it fails."""
    folders = [folder for pattern in folder_patterns for folder in sorted(glob(pattern))[::-1]]
    if path := shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]])):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed.")
    pytest.skip(f"{name} is not installed.")
