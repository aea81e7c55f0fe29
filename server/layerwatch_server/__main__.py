from layerwatch_server._cli import main

main()
