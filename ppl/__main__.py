from ppl.cli import main

main()
