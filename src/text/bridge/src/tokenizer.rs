use crate::{Bytes, Output, Slice, guard};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
    TokenizerImpl,
};

type BpeTokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

// The general reader copies the vocabulary several times to find its kind, and most are BPE.
fn read(json: &[u8]) -> tokenizers::Result<Tokenizer> {
    BpeTokenizer::from_bytes(json)
        .map(Tokenizer::from)
        .or_else(|_| Tokenizer::from_bytes(json))
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_new(json: Bytes, handle: &mut *mut Tokenizer, out: Output) -> bool {
    guard(out, || {
        let mut tokenizer = read(json.get())?;
        tokenizer.with_padding(None).with_truncation(None)?;
        let decoder = serde_json::to_string(&tokenizer.get_decoder())?;
        *handle = Box::into_raw(Box::new(tokenizer));
        Ok(decoder)
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_free(_tokenizer: Box<Tokenizer>) {}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_encode(
    tokenizer: &Tokenizer,
    text: Bytes,
    add_special: bool,
    out: Output,
) -> bool {
    guard(out, || {
        let encoding = tokenizer.encode_fast(text.text()?, add_special)?;
        let ids = encoding.get_ids().iter();
        Ok(ids.flat_map(|id| id.to_ne_bytes()).collect::<Vec<u8>>())
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_offsets(
    tokenizer: &Tokenizer,
    text: Bytes,
    add_special: bool,
    out: Output,
) -> bool {
    guard(out, || {
        let encoding = tokenizer.encode(text.text()?, add_special)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        let numbers = tokens.flat_map(|(&id, &(begin, end))| [id, begin as u32, end as u32]);
        Ok(numbers.flat_map(u32::to_ne_bytes).collect::<Vec<u8>>())
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_size(tokenizer: &Tokenizer) -> u32 {
    let largest = tokenizer.get_vocab(true).into_values().max();
    largest.map_or(0, |id| id.saturating_add(1))
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_decode(
    tokenizer: &Tokenizer,
    ids: Slice<u32>,
    skip_special: bool,
    out: Output,
) -> bool {
    guard(out, || tokenizer.decode(ids.get(), skip_special))
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_piece(
    tokenizer: &Tokenizer,
    id: u32,
    special: &mut bool,
    out: Output,
) -> bool {
    guard(out, || {
        let piece = tokenizer.id_to_token(id).unwrap_or_default();
        *special = tokenizer.get_added_vocabulary().is_special_token(&piece);
        Ok(piece)
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_tokenizer_id(tokenizer: &Tokenizer, piece: Bytes) -> i64 {
    let id = piece.text().ok().and_then(|p| tokenizer.token_to_id(p));
    id.map_or(-1, i64::from)
}
