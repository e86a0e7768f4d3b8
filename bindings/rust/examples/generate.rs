//! Continues a prompt greedily, and prints the text and then its token ids.

use warploom::{Engine, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, model, prompt] = arguments.as_slice() else {
        return Err("usage: generate MODEL PROMPT".into());
    };
    let engine = Engine::open(model, &Options::default())?;
    let mut request = Request::text(prompt);
    request.max_tokens = Some(16);
    request.temperature = Some(0.0);

    let mut ids = Vec::new();
    // In async code: while let Some(event) = reply.recv().await
    for event in engine.generate(&request)?.blocking() {
        let event = event?;
        print!("{}", event.text);
        ids.extend(event.tokens.iter().map(u32::to_string));
    }
    println!("\n{}", ids.join(" "));
    Ok(())
}
