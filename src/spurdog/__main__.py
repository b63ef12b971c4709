from spurdog.cli import main

main(prog_name="spurdog")
