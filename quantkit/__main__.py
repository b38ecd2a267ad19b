from quantkit.cli.launch import main

main()
