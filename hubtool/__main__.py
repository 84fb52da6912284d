from hubtool.cli.main import main

main()
