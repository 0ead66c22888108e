from powerd.cli.main import main

main()
