FROM base AS train
