# What fp8conv knows of model families. A header cannot tell a linear layer from an embedding or a
# router, so a weight is quantized only if its name is under `linear` and nothing here keeps it.
# In a denoiser, so is any other weight within a numbered layer.
# A name is the tail of a module's name, in whole segments; # stands for a number.
# tests/test_family_table.py checks this file against every architecture in transformers.

linear: [
  # Attention.
  q_proj, k_proj, v_proj, o_proj, out_proj, qkv_proj, query, key, value, query_key_value, W_pack,
  wq, wk, wv, wo, wqkv, Wqkv, Wo, q, k, v, o, q_lin, k_lin, v_lin, out_lin, qkv, attn.proj,
  query_proj, key_proj, self.value_proj, att_proj, attn_out, c_attn,
  q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, wq_a, wq_b, wkv_a_with_mqa, wkv_b,
  attn.wkv, wo_a, wo_b,
  # Linear attention and Mamba.
  in_proj_qkv, in_proj_z, in_proj_qkvz, mixer.in_proj, mamba.in_proj, conv.in_proj,
  # Feed-forward.
  gate_proj, up_proj, down_proj, gate_up_proj, w1, w2, w3, wi, wi_0, wi_1, Wi, fc1, fc2, dense,
  dense_h_to_4h, dense_4h_to_h, c_fc, c_proj, c_fc_0, c_fc_1, fc_in, fc_out, lin1, lin2, ffn,
  dense1, dense2, ffn_output, ff_proj, ff_out, intermediate_dense, output_dense, linear1, linear2,
  shared_mlp.input_linear, shared_mlp.output_linear,
  # Diffusion transformers: Flux, SD3 and Wan, under their own names and under diffusers'.
  img_attn.proj, txt_attn.proj, img_mlp.#, txt_mlp.#, attn2.proj, ffn.#,
  to_q, to_k, to_v, to_out.#, add_q_proj, add_k_proj, add_v_proj, to_add_out, net.#.proj, net.#,
  proj_mlp, single_transformer_blocks.#.proj_out, k_img, v_img,
]

# Names that belong to linear layers only in some families. No entry under `keep` applies to them.
linear_in:
  alice_ai: [b_proj, f_a_proj]
  bailing_hybrid: [b_proj, f_proj, g_proj]
  cosmos3_edge: [to_out]
  cosmos3_omni: [to_out]
  cpmant: [project_q, project_k, project_v, attention_out, w_0, w_1, w_out]
  ctrl: [Wq, Wk, Wv]
  dory: [g_proj]
  glm5_next_text: [b_proj, f_a_proj, g_a_proj]
  hy_v4: [linear_gate]
  hy_v4_vl_text: [linear_gate]
  kimi_linear: [b_proj, f_a_proj, g_proj]
  minimax_m3: &minimax_m3_linear [index_q_proj, index_k_proj]
  minimax_m3_vl: *minimax_m3_linear
  moshi: [q_proj.linear, k_proj.linear, v_proj.linear, o_proj.linear]
  olmo_hybrid: [g_proj]
  pix2struct: [attention.output]
  prophetnet: [value_proj, feed_forward.intermediate, feed_forward.output]
  recurrent_gemma: [linear_x, linear_y, linear_out]
  ricursive: [g_proj]
  rwkv: [receptance, attention.output]
  step5: [g_proj]
  xlnet: [ff.layer_1, ff.layer_2]
  xlstm: [proj_up, proj_up_gate, proj_down, ogate_preact]
  zamba: [layers.#.linear]
  zaya: [v_proj_current, v_proj_delayed]

embeddings: [embed_tokens, embed_tokens_per_layer, word_embeddings, wte, wpe, shared, tok_embeddings,
  embed_in, embed, embeddings, embedding, token_embedding, position_embedding, position_embeddings,
  embed_positions, token_type_embeddings, relative_attention_bias, pos_embed, embedding_table]

# A regex for any one segment of the names within a vision or audio tower, or its projector.
tower: '.*(vision|visual|audio|image|video|speech_enc|projector|perceiver|resampler).*|vit|vpm|apm|qformer|connector|merger|aligner|mlp1|sam_model'

# The first entry that fits decides. `names` are tails; `within` is a regex for any one segment.
# `only` lists model types. roles.py has each role's reason for being kept.
keep:
  - role: EMBEDDING
    within: 'ngram_embedding'
  - role: HEAD
    names: [lm_head, embed_out, output, head, score, classifier, qa_outputs, lm_head.dense,
      predictions.decoder, shared_head.head]
  - role: ROUTER
    names: [gate, router, router.layer, router.proj, router.classifier, gate.wg, shared_expert_gate,
      gate.down_proj]
    within: 'router_mlp'
  - role: PREDICTION
    names: [eh_proj, mtp.fc, e_proj, h_proj]
  - role: INDEXER
    names: [weights_proj, indexer.wk]
  - role: COMPRESSOR
    names: [compressor.wkv, compressor.wgate]
  - role: RECURRENT
    names: [in_proj_a, in_proj_b, in_proj_ba, b_proj, f_a_proj, f_b_proj, g_a_proj, g_b_proj, dt_proj,
      x_proj, linear_attn.in_proj]
  - role: MODULATION
    within: 'img_mod|txt_mod|modulation|adaLN_modulation|norm1|norm1_context|norm_out'
  - role: BESIDE_DENOISER
    within: 'text_encoders|cond_stage_model|conditioner|first_stage_model|vae'
  - role: SHARED
    within: 'shared_transf|shared_transformer'
  - role: UNNAMEABLE
    within: '.*'
    only: [zamba2]
  - role: INTEGER_LAYER
    within: '.*'
    only: [ibert]
  - role: CONV1D
    names: [c_attn, c_fc, c_proj, q_attn]
    only: [gpt2, gpt-sw3, openai-gpt, imagegpt, clvp, decision_transformer, btlm, jais]

# Engines fuse these into one layer if they are siblings. They also fuse all of a layer's experts.
fused:
  - [q_proj, k_proj, v_proj]
  - [query, key, value]
  - [wq, wk, wv]
  - [q, k, v]
  - [gate_proj, up_proj]
  - [w1, w3]
  - [wi_0, wi_1]
  - [c_fc_0, c_fc_1]
  - [q_a_proj, kv_a_proj_with_mqa]
  - [wq_a, wkv_a_with_mqa, wkv]
  - [in_proj_qkv, in_proj_z]
  - [in_proj_b, in_proj_a]
# Some families fuse more. scripts/engine_tables.py holds both lists against vLLM's.
fused_in:
  alice_ai: [[q_proj, k_proj, v_proj, b_proj, f_a_proj]]
  bailing_hybrid: [[q_proj, k_proj, v_proj, b_proj]]
  beam: [[q_proj, k_proj, v_proj, gate_proj, up_proj, output_gate_proj]]
  glm5_next_text: [[q_proj, k_proj, v_proj, b_proj, f_a_proj, g_a_proj]]
  hy_v4: &hy_v4 [[gate_proj, linear_gate, up_proj]]
  hy_v4_vl_text: *hy_v4
  kimi_linear: [[q_proj, k_proj, v_proj, b_proj, f_a_proj, g_proj, q_a_proj, kv_a_proj_with_mqa]]
  minimax_m3: &minimax_m3 [[q_proj, k_proj, v_proj, index_q_proj, index_k_proj]]
  minimax_m3_vl: *minimax_m3
  olmo_hybrid: [[q_proj, k_proj, v_proj, g_proj]]
  qwen4_exp_text: &qwen4 [[key_proj, value_proj]]
  qwen4_moe_text: *qwen4
  qwen4_text: *qwen4
  ricursive: [[q_proj, k_proj, v_proj, g_proj]]
  step5: [[q_proj, k_proj, v_proj, g_proj, sparse_indexer_q, sparse_indexer_k, sparse_indexer_z]]
  zaya: [[q_proj, k_proj, v_proj, v_proj_current, v_proj_delayed]]

# Tensor parallelism cuts most weights by rows. It cuts these by columns, or not at all.
split_by_columns: [o_proj, out_proj, wo, Wo, o, out_lin, attn_out, down_proj, w2, fc2, dense_4h_to_h,
  wo_b, dense, c_proj, fc_out, lin2, ff_out, output_linear]
not_split: [q_a_proj, kv_a_proj_with_mqa, wq_a, wkv_a_with_mqa, wkv]

# Layers that engines take quantized only in some groups. In any other, they are kept.
only_groups:
  - reason: SGLang reorders its rows but not their scales
    families: [llama4, llama4_text]
    names: [q_proj, k_proj]
    groups: [tensor, 128x128]
  - reason: vLLM takes it in FP8 only with the blocks of its maker's release
    families: [mimo_v2, mimo_v2_flash]
    names: [qkv_proj]
    groups: []
  - reason: vLLM has no place for a scale that covers all of it
    families: [minimax_m3, minimax_m3_vl]
    names: [index_q_proj, index_k_proj]
    groups: [row, 1x32, 1x64, 1x128, 128x128]
  - reason: engines run it as a batch of matrices, with 128x128 scales only
    families: [deepseek_ref, deepseek_v4, deepseek_v41]
    names: [wo_a]
    groups: [128x128]

# vLLM looks for some layers under other names than the checkpoint's, so a config must have both.
# Each entry is a regex and its replacement, where <past> is the layer's number plus the count of layers.
vllm_names:
  falcon_h1: {'\.layers\.\d+\.mamba\.': .<past>.mixer., '\.self_attn\.': .}
  granitemoehybrid: {'\.mamba\.': .mixer.}
  lfm2: &lfm2 {'\.conv\.': .short_conv.}
  lfm2_moe: *lfm2
  minimax_m2: {'\.block_sparse_moe\.': .mlp.}
  zaya: {'\.qkv_proj\.\w+$': .qkv_proj.proj}
# Why vLLM would misread these families under `quant_method: fp8`.
not_as_deepseek:
  minimax_m3: &renames_scales it renames their weight_scale_inv
  minimax_m3_vl: *renames_scales
  olmo_hybrid: it finds their kept layers only by patterns

# Heads that may share the embedding's weight. They then have no tensor, yet must be listed as
# unquantized. lm_head always is.
heads:
  proj_out: [whisper, canary, cohere_asr_v2, moonshine]
  cls.predictions.decoder: [bert, big_bird, blip, deberta, deberta-v2, ernie, fnet, layoutlm,
    megatron-bert, mobilebert, mra, nomic_bert, nystromformer, roc_bert, roformer, squeezebert, tapas, yoso]
  lm_head.decoder: [bert-generation, camembert, data2vec-text, esm, gte, ibert, jina_embeddings_v3,
    longformer, luke, mpnet, roberta, roberta-prelayernorm, xlm-roberta, xlm-roberta-xl, xmod]
  predictions.decoder: [albert]
  entity_predictions.decoder: [luke]
  output_projection: [biogpt, trocr, fsmt]
  generator_lm_head: [convbert, electra]
  vocab_projector: [distilbert]
  pred_layer.proj: [flaubert, xlm]
  embed_out: [gpt_neox, gpt_neox_japanese]
  decoder: [modernbert, modernbert-decoder]
  lm_head.out_proj: [t5gemma, t5gemma2]
  lm_loss: [xlnet]
  ctc_head: [granite_speech5_ctc]
  unembedding_projection: [neomme]
  fine_acoustics.lm_heads.#: [bark]
  decoder.bbox_embed.layers.#: [pp_doclayout_v3]
  decoder.class_embed: [pp_doclayout_v3]

# transformers splits or merges these layers as it loads them, and would lose their scales.
split:
  gte: [attention.qkv_proj]
  hrm_text: [attn.gqkv_proj, mlp.gate_up_proj]
  jina_embeddings_v3: [mixer.Wqkv]
  minimax_m3_vl: [shared_experts.gate_proj, shared_experts.up_proj]
  molmo2_text: [mlp.ff_proj, self_attn.att_proj]
  molmo3_text: [att_proj, ff_proj]
  nomic_bert: [attn.Wqkv]
  param2moe: [attention.query_key_value]
  radio: [attn.qkv]
  sarvam_moe: [attention.query_key_value]
  tipsv2_vision_model: [attn.qkv]
# Here those layers are most of the model. They are quantized, and transformers refuses the result.
mostly_split: [hrm_text, molmo2_text, molmo3_text]
# transformers reorders these layers' rows as it loads them, so an adapter's rows are in another order.
reordered:
  mistral_large4: [attention.wq, attention.wk]
# The product of PEFT's factors for these families' stacks is [in, out], and not [out, in].
peft_transposes_stacks: [llama4, llama4_text]

# Families whose experts may be stacked in 3-D tensors, gate before up, and whose loaders take one
# weight per expert. `rows` is [experts, out, in].
stacked:
  rows: [afmoe, axk1, axk2, bailing_hybrid, beam, cohere2_moe, deepseek_v2, deepseek_v3, deepseek_v32,
    diffusion_gemma, dots1, ernie4_5_moe, exaone_moe, flex_olmo, gemma4, gemma4_text, glm4_moe,
    glm4_moe_lite, glm4v_moe, glm5_next, glm_moe_dsa, granitemoe, granitemoe_swa,
    granitemoehybrid, granitemoeshared, hunyuan_v1_moe, hy_v3, hy_v4, hy_v4_vl_text, laguna, lara_mini,
    mellum, mimo_v2_flash, minimax_m3_vl_text, mistral4, olmoe, qwen2_moe, qwen3_5_moe,
    qwen3_5_moe_text, qwen3_moe, qwen3_next, qwen3_omni_moe_text, qwen3_vl_moe, qwen3_vl_moe_text,
    qwen4_exp_text, qwen4_moe_text, solar_open, step3p5, step3p7, zaya]
  transposed: [aria, aria_text, llama4, llama4_text, qwen3_vl_moe, qwen3_vl_moe_text]
  interleaved: [gpt_oss]
# vLLM takes these families' experts only as stacks, each with `.weight_scale` after its module.
stays_stacked: [zaya]
# Those whose stacks have other names than the usual two. experts.py has the names.
stack_names:
  aria: [aria, aria_text]
  granite: [granitemoe, granitemoehybrid, granitemoeshared]
  step: [step3p5, step3p7]
# transformers builds these families' experts one by one whenever the model is quantized.
always_split: [llama4, llama4_text]
# transformers has no rule for loading these families' experts one by one.
never_split: [aria, aria_text, diffusion_gemma, gemma4, gemma4_text, granitemoe, granitemoe_swa,
  granitemoehybrid, granitemoeshared, hy_v4, hy_v4_vl, hy_v4_vl_text, inkling_text, lara_mini,
  minimax_m3_vl_text, mistral4, muse_spark, muse_spark_text, qwen3_vl_moe, qwen3_vl_moe_text, step3p5,
  step3p7, zaya]
# vLLM takes these families' experts for FP4 unless the config's `expert_dtype` says otherwise.
needs_expert_dtype: [deepseek_v4, deepseek_v41]
# vLLM quantizes these families' routers unless the config says not to.
quantizes_routers: [qwen3_moe]
# These families' tensors rightly differ from what their configs seem to say, so verify does not
# hold the one against the other.
irregular: [blip_2_qformer, dory, evolla, fun_asr_nano_encoder, higgs_audio_v2, kolibri1_1, mimi,
  mimi_decoder, mimo_v2_flash, molmo2, molmo2_text, molmo3, molmo3_text,
  nemotron3_5_transcribe_word_timestamp, zamba, zamba2]
