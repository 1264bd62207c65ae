from hsitool.cli import main

main()
