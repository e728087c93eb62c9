from rollserve.cli import app

app(prog_name="rollserve")
