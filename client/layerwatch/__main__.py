from layerwatch._cli import main

main()
