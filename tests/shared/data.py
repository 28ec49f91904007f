import os
from pathlib import Path

DATA = Path(os.environ["NNDRIVER_TEST_DATA"])
