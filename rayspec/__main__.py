from rayspec.cli.main import main

main()
