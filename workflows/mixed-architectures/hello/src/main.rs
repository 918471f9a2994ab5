fn main() {
    let rank = std::env::var("PODWRIGHT_RANK").unwrap_or_default();
    println!("rank {rank} runs on {}", std::env::consts::ARCH);
}
