import sys
from pathlib import Path

# Other processes load the rigs by name, which pytest's own way of importing would not allow.
sys.path.insert(0, str(Path(__file__).parent / "rigs"))
