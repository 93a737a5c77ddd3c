from cmfjax.cli import main

main()
