from chimod_server.cli import main

raise SystemExit(main())
