from gradaudit_cli.main import main

main()
