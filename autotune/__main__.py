from autotune.cli import main

main(prog_name="autotune")
