from shardwright.launch.cli import main

main()
