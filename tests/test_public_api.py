import importlib
import re
from pathlib import Path

import pytest

PUBLIC = [
    *("ifrt_py", "ifrt_py.backend", "ifrt_py.extend", "ifrt_py.serving", "ifrt_py.testing"),
    *("ifrt_profiling", "ifrt_remote", "ifrt_xla", "ifrt_xla.distributed"),
]
PAGES = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_exists_and_is_in_the_docs(module):
    module = importlib.import_module(module)
    words = set(re.findall(r"\w+", "\n".join(page.read_text(encoding="utf-8") for page in PAGES)))
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert [name for name in module.__all__ if name not in words] == []
