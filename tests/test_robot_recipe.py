"""`mk.recipes.robot`."""

import numpy as np
import pytest
import torch

import mediakit as mk
from mediakit.testing.robots import write_episodes

ACTIONS = np.arange(24, dtype=np.float32).reshape(2, 6, 2) ** 2
OPTIONS = {"size": 16, "batch_size": 4, "workers": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    white = np.full((6, 16, 32, 3), 255, np.uint8)
    episodes = [{"action": own, "observation.images.top": white, "task": "Wave"} for own in ACTIONS]
    return write_episodes(tmp_path_factory.mktemp("robot"), episodes)


def test_chunks_are_scaled_and_can_be_undone(folder):
    scaling, rows = mk.recipes.robot(folder, chunk=3, **OPTIONS).scaling, ACTIONS.reshape(12, 2)
    batches = list(mk.recipes.robot(folder, chunk=3, train=False, scaling=scaling, normalize="signed", **OPTIONS))
    actions = torch.cat([batch["action"] for batch in batches])
    expected = ACTIONS[:, np.minimum(np.arange(6)[:, None] + np.arange(3), 5)].reshape(12, 3, 2)
    np.testing.assert_allclose(actions, (expected - rows.mean(0)) / rows.std(0), atol=1e-5)
    np.testing.assert_allclose(scaling.undo({"action": actions})["action"], expected, atol=1e-3)
    assert batches[1]["action_is_pad"].sum(1).tolist() == [1, 2, 0, 0]
    np.testing.assert_allclose(
        batches[0]["observation.images.top"][0, 0, :, 0], [-1] * 4 + [1] * 8 + [-1] * 4, atol=0.02
    )


def test_it_resumes(folder):
    loader, resumed = (mk.recipes.robot(folder, chunk=3, steps=5, **OPTIONS) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    rest = [batch["key"] for batch in batches]
    assert len(rest) == 4 and [batch["key"] for batch in resumed] == rest


def test_what_would_be_wrong_is_refused(folder):
    with pytest.raises(ValueError, match="scaling=train_loader"):
        mk.recipes.robot(folder, train=False)
    for windows in (None, {"action": range(2)}):
        with pytest.raises(ValueError, match=r"range\(3\)"):
            mk.recipes.robot(mk.from_lerobot(folder, windows=windows), chunk=3)
