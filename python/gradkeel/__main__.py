from gradkeel.cli import main

raise SystemExit(main())
