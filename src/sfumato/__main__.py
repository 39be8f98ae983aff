from sfumato.app.cli import main

main()
