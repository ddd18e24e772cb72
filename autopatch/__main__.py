from autopatch.cli import main

raise SystemExit(main())
