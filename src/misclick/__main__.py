from misclick.cli.app import main

main()
