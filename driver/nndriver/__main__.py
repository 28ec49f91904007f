from nndriver.cli import main

main()
