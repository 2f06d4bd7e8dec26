from warpbook.cli import app

app(prog_name="warpbook")
