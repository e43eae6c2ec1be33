from _hp_verify.command import main

main()
