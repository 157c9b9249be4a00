import sys

from gradmill_cli.main import main

sys.exit(main())
