import re

import jax
import pytest

from jaxntp.config.loading import load_config
from jaxntp.training.run import train


@pytest.mark.slow
def test_a_resumed_run_is_profiled_for_five_compiled_steps_with_its_layers_named(tiny_settings, tiny_run, tmp_path):
    settings, run = [*tiny_settings, "mesh.data=1"], tmp_path / "run[1]"
    train(load_config(None, settings), run, stop_after=lambda row: row["step"] == 5)
    assert not (run / "profile").exists()
    train(load_config(None, [*settings, "train.profile=true"]), run)
    assert (run / "metrics.jsonl").read_bytes() == (tiny_run / "metrics.jsonl").read_bytes()

    (file,) = (run / "profile").rglob("*.xplane.pb")
    trace = jax.profiler.ProfileData.from_serialized_xspace(file.read_bytes())
    events = [dict(event.stats) for plane in trace.planes for line in plane.lines for event in line.events]
    assert sorted(int(each["step_num"]) for each in events if "step_num" in each) == [7, 8, 9, 10, 11]
    assert any(each.get("hlo_module") == "jit_train_step" for each in events)
    # The trace holds the step's program, whose operations carry the names.
    names = b"\n".join(re.findall(rb"jit\(train_step\)/[\w()/.]+", file.read_bytes())).decode()
    for layer in ("Embed", "Block/attention_norm", "Block/attention/", "Block/mlp/", "Head"):
        assert re.search(rf"/jvp\(.*{layer}", names) and re.search(rf"transpose\(jvp\(.*{layer}", names), layer
    assert {"loss", "tracking", "optimizer"} <= {name.split("/")[1] for name in names.splitlines()}
