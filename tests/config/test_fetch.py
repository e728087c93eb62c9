import logging

import pytest

from rollserve.config.fetch import _LoggedProgress, fetch_model
from rollserve.config.settings import Settings
from rollserve.errors import StartupError


def test_a_download_logs_its_bytes_without_flooding(caplog):
    caplog.set_level(logging.INFO)
    with _LoggedProgress(total=1000, unit="B", desc="Downloading", name="hub") as bar:
        for _ in range(10):
            bar.update(100)
            bar.refresh()
    (line,) = caplog.messages
    assert "100/1000" in line


@pytest.mark.parametrize(
    ("model_id", "reason"),
    [("./weights", "there is no folder {}/weights"), (None, "no config.json in {}")],
)
def test_a_model_that_is_not_there(tmp_path, model_id, reason):
    with pytest.raises(StartupError, match=reason.format(tmp_path)):
        fetch_model(Settings(model_id=model_id), tmp_path)
