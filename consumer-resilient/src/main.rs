fn main() -> std::process::ExitCode {
    consumer_resilient::main()
}
