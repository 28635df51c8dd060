"""import-linter orders the packages. This test also rules out cycles between the modules of one package."""

import ast
from graphlib import TopologicalSorter

from tests.tool import REPOSITORY


def iter_imported_names(path):
    """Yield every name that may be a module, from all imports: lazy, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}:{node.lineno}: expected an absolute import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_modules_have_no_import_cycle():
    paths_by_module = {
        ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (REPOSITORY / "bpftrace_perf").rglob("*.py")
    }
    imports_by_module = {
        module: {
            name if name in paths_by_module else name.rpartition(".")[0] for name in iter_imported_names(path)
        }
        for module, path in paths_by_module.items()
    }
    assert "bpftrace_perf.errors" in imports_by_module["bpftrace_perf.target.target"]
    TopologicalSorter(imports_by_module).prepare()  # raises CycleError, which lists the modules
