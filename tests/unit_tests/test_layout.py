"""What import-linter cannot hold the package to."""

from collections import Counter
from pathlib import Path

import megatok


def test_every_folder_can_be_read_at_a_glance():
    paths = Path(megatok.__file__).parent.rglob("*.py")
    modules = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {folder.name: count for folder, count in modules.items() if count > 18} == {}
