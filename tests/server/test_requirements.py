import importlib.util
import os
import signal
import zipfile

from tests.support.server import Server, model_folder, refusal

HANDLER = """
import greeting, regex
from djl_python import Output

def handle(inputs):
    return Output().add_as_json([greeting.VERSION, regex.VERSION])
"""
OFFLINE = {"DJL_OFFLINE": "true"}


def add_wheel(folder, name, version, requires=""):
    (folder / "requirements").mkdir(exist_ok=True)
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"requirements/{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"{about}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        )
        wheel.writestr(
            f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{about}/RECORD", "")


def test_they_are_installed_once_and_for_the_worker_alone(tmp_path):
    folder = model_folder(tmp_path, handler=HANDLER)
    add_wheel(folder, "greeting", "1.0", "Requires-Dist: numpy")  # which is ours, and has no wheel
    add_wheel(folder, "regex", "0.1")  # in place of ours
    (folder / "requirements.txt").write_text("# mine\r\ngreeting\r\nregex==0.1", "utf-16")
    with Server(folder, env=OFFLINE) as server:
        assert server.post({}).json() == ["1.0", "0.1"]
        os.kill(server.worker_pid, signal.SIGKILL)
        server.wait_for_log("has taken over")
        assert server.post({}).json() == ["1.0", "0.1"]
    assert server.log.count("Successfully installed") == 1
    assert importlib.util.find_spec("greeting") is None


def test_a_failure_stops_start_up_with_pips_reason(tmp_path):
    folder = model_folder(tmp_path, handler=HANDLER)
    add_wheel(folder, "greeting", "1.0")
    (folder / "requirements.txt").write_text("greeting==2.0\n")
    error = refusal(folder, env=OFFLINE).partition("Error: pip could not install")[2]
    assert "No matching distribution found for greeting==2.0" in error
