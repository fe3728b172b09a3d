from asyncnnfw._cli import main

raise SystemExit(main())
