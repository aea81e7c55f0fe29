from layerwatch._cli.app import main

main()
