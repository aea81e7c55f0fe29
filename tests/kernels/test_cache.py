import hashlib
from pathlib import Path

from layerwatch._kernels import cpu_intrinsics, cpu_loops, cpu_vector_pass


def test_a_change_to_the_compiled_helpers_reaches_numbas_cache():
    source = "".join(Path(each.__file__).read_text() for each in (cpu_intrinsics, cpu_vector_pass))
    assert hashlib.sha256(source.encode()).hexdigest()[:12] == cpu_loops.HELPERS_DIGEST
