from pseudosig_cli.cli import main

main()
