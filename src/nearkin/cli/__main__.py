from nearkin.cli import app

app(prog_name="nearkin")
