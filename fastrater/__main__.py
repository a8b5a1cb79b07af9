from fastrater.cli import main

main()
