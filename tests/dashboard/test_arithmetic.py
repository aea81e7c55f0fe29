import subprocess
from pathlib import Path

from tests.support.servers import require_program


def test_the_arithmetic_behind_the_plots():
    words = [require_program("node"), "--test", Path(__file__).with_name("arithmetic.test.mjs")]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
