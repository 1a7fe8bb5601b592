from tinct_cli.main import main

main()
