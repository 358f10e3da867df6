fn main() -> std::process::ExitCode {
    mock_service::main()
}
