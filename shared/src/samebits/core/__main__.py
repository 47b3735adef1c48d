from samebits.core.cli import main

raise SystemExit(main())
