"""The demo trains through the fused kernel, and its numbers and alerts come back over HTTP."""

import pytest
import torch

from layerwatch._cli.demo import runs


@pytest.mark.full
@pytest.mark.newest
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_eager_and_compiled(server, client):
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        ids = [runs.train("faulty", server.address, bool, how).run_id for how in (False, True)]
    torch.compiler.reset()
    eager, compiled = (
        {
            (r["step"], r["layer"], r["kind"], r["tensor"]): r["l2"]
            for r in client.records(id, max_step=10)
            if r["kind"] != "signal"
        }
        for id in ids
    )
    assert {kind for _, _, kind, _ in eager} >= {"input", "output", "grad_output", "update"}
    assert compiled == pytest.approx(eager, rel=1e-2, abs=1e-6)
    for id in ids:
        run = client.run(id)
        assert (run["streams"][0]["environment"]["kernel"], run["skipped"]) == ("numba", {})
        alerts = [(each["rule"], each["step"], each["layer"]) for each in client.alerts(id)]
        assert alerts == [("non_finite", runs.NAN_STEP, "compress")]
