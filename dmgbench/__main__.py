from dmgbench.cli import main

main()
