from ppl.cli import program

program()
