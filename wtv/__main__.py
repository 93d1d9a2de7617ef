from wtv.cli.main import main

main(prog_name="wtv")
