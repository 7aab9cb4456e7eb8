from rollout_farm.cli import main

main()
